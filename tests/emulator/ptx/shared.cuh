#pragma once

constexpr u32 OWN_RANK = ~0u;

// Checks the access, and gives its host address.
u8* shared_at(u32 offset, u32 bytes, u32 alignment, u32 rank = OWN_RANK);
void note_access(const char* kind, u32 offset, u32 bytes, u32 lane = threadIdx.x);
u32 shared_address(u32 offset);
void ldmatrix(u32 offset, u32* pairs, int count, bool transpose);
void stmatrix(u32 offset, const u32* pairs, int count, bool transpose);

template <class T> T& shared(u32 offset) {
  note_access(__PRETTY_FUNCTION__, offset, sizeof(T));
  return *reinterpret_cast<T*>(shared_at(offset, sizeof(T), alignof(T)));
}

template <class T> T load_from_peer(u32 offset, u32 rank) { return *reinterpret_cast<T*>(shared_at(offset, 16, 16, rank)); }
inline void store_to_peer(u32 offset, u32 rank, u32 word) { memcpy(shared_at(offset, 4, 4, rank), &word, 4); }
template <int COUNT, bool TRANSPOSE> void store_matrices(u32 offset, const u32 (&pairs)[COUNT]) { stmatrix(offset, pairs, COUNT, TRANSPOSE); }
template <int COUNT, bool TRANSPOSE> void load_matrices(u32 offset, u32* pairs) { ldmatrix(offset, pairs, COUNT, TRANSPOSE); }
template <class T> T load_shared(u32 offset, u32 constant) { return shared<T>(offset + constant); }
inline u32 whole(u32 offset) { return offset; }
