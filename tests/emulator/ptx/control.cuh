#pragma once

void wait_for_previous_kernel();
void setmaxnreg();
bool elect_one();

inline void allow_next_kernel() {}
template <int REGISTERS> void shrink_registers() { setmaxnreg(); }
template <int REGISTERS> void grow_registers() { setmaxnreg(); }
inline void prefetch_to_l2(const void*) {}
template <class T> T load_through_l2(const T* address) { return *address; }
inline void store_words(void* address, const u32 (&words)[4]) { *static_cast<Packed<u32, 4>*>(address) = {words[0], words[1], words[2], words[3]}; }
inline void fence_block() {}
inline void fence_device() {}
