// Shared memory. Every wrapper in this folder takes byte offsets into the block's dynamic shared memory.
#pragma once

extern __shared__ __align__(1024) u8 shared_bytes[];

template <class T> INLINE T& shared(u32 offset) { return *reinterpret_cast<T*>(shared_bytes + offset); }

INLINE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_bytes)) + offset; }

// Keeps a thread's offset in one register. The compiler would take it apart, and add the parts up again in each loop.
INLINE u32 whole(u32 offset) {
  asm("" : "+r"(offset));
  return offset;
}

// With the base in that register too, so that `constant` becomes the load's immediate offset.
template <class T> INLINE T load_shared(u32 offset, u32 constant) {
  return *reinterpret_cast<const T*>(static_cast<const u8*>(__cvta_shared_to_generic(whole(shared_address(offset)))) + constant);
}

INLINE u32 peer_address(u32 offset, u32 rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(offset)), "r"(rank));
  return address;
}

// 16 bytes from the shared memory of a block of this cluster.
template <class T> INLINE T load_from_peer(u32 offset, u32 rank) {
  static_assert(sizeof(T) == 16);
  uint4 words;
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "r"(peer_address(offset, rank)) : "memory");
  T value;
  memcpy(&value, &words, 16);
  return value;
}

INLINE void store_to_peer(u32 offset, u32 rank, u32 word) {
  asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(peer_address(offset, rank)), "r"(word) : "memory");
}

// Loads COUNT (2 or 4) 8x8 matrices of 16-bit elements, from sm75. Lane 8i + r gives the offset of row r of matrix i.
template <int COUNT, bool TRANSPOSE> INLINE void load_matrices(u32 offset, u32* pairs) {
  const u32 address = shared_address(offset);
  if constexpr (COUNT == 4 && TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address));
  else if constexpr (COUNT == 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address));
  else if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(address));
}

// Stores COUNT (2 or 4) 8x8 matrices of 16-bit elements in the same way, from sm90.
template <int COUNT, bool TRANSPOSE> INLINE void store_matrices(u32 offset, const u32 (&pairs)[COUNT]) {
  const u32 address = shared_address(offset);
  if constexpr (COUNT == 4 && TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
  else if constexpr (COUNT == 4)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
  else if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                 ::"r"(address), "r"(pairs[0]), "r"(pairs[1]) : "memory");
}
