#pragma once
#include "ptx/shared.cuh"

struct Coordinates { int inner, outer, batch; };

void tma_load(const TensorMap& map, Coordinates at, u32 to, u32 barrier);
void tma_load_multicast(const TensorMap& map, Coordinates at, u32 to, u32 barrier, u16 ranks);
struct Im2colCoordinates {
  int channel, pixel[3], image;
  u16 tap[3];
};

void load_im2col(const TensorMap& map, const Im2colCoordinates& at, int rank, u32 to, u32 barrier, u16 ranks);
template <int RANK, bool TO_MANY> void tma_load_im2col(const TensorMap& map, const Im2colCoordinates& at, u32 to, u32 barrier, u16 ranks) {
  load_im2col(map, at, RANK, to, barrier, TO_MANY ? ranks : 0);
}

void tma_prefetch_to_l2(const TensorMap& map, Coordinates at);
void tma_store(const TensorMap& map, Coordinates at, u32 from);
void tma_commit_stores();
void finish_stores(u32 pending);

inline void prefetch_map(const TensorMap&) {}
template <int PENDING> void tma_wait_stores() { finish_stores(PENDING); }
inline void fence_for_copy_engine() {}
