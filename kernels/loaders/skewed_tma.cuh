// Factor a, where its lines start anywhere. TMA reads only from 16-byte boundaries, but every eighth line is equally
// far past one. So it brings each of the eight classes of lines as one box, a unit wider than the tile, and two
// spare warps then shift them into the layout that wgmma reads.
#pragma once
#include "loaders/tiled_loader.cuh"
#include "words.cuh"

constexpr int CLASSES = 8, UNIT = 16 / sizeof(Factor);
constexpr int CLASS_LINES = (A_K_MAJOR ? TILE_M : TILE_K) / CLASSES, LINE_UNITS = (A_K_MAJOR ? TILE_K : TILE_M) / UNIT;
constexpr u32 RAW_LINE_BYTES = 16 * (LINE_UNITS + 1), CLASS_BYTES = CLASS_LINES * RAW_LINE_BYTES;
static_assert(CLASSES * CLASS_BYTES == A_LOADED_BYTES && CLASS_BYTES % 128 == 0);

// In elements, from the maps' address.
INLINE u32 class_start(const Product& product, u32 line_class) { return product.skew.lead + line_class * product.skew.pitch; }

// A row of a map is eight lines. The classes that have one line more than the rest have a map of their own.
struct SkewedFactor {
  using Shared = Sharers<true>;
  const Product& product;
  int start, batch;

  static INLINE SkewedFactor of(const Product& product, const Work& work, int batch) { return {product, work.m, batch}; }

  template <class Visit> INLINE void for_each_box(int k, Visit visit) const {
    UNROLL for (int own = 0; own < CLASSES; own += Shared::COUNT) {
      const int line_class = own + Shared::slice();
      const TensorMap& map = line_class < product.skew.longer_classes ? product.tensor_maps[TENSOR_MAPS - 1] : product.map_a;
      const int inner = class_start(product, line_class) / UNIT * UNIT + (A_K_MAJOR ? k : start);
      visit(map, {inner, (A_K_MAJOR ? start : k) / CLASSES, batch}, line_class * CLASS_BYTES);
    }
  }

  INLINE void load(int k, u32 tile, u32 barrier) const {
    for_each_box(k, [&](const TensorMap& map, Coordinates at, u32 offset) { Shared::load(map, at, tile + offset, barrier); });
  }

  INLINE void prefetch(int k) const {
    for_each_box(k, [](const TensorMap& map, Coordinates at, u32) { tma_prefetch_to_l2(map, at); });
  }
};

using Loader = TiledLoader<SkewedFactor>;

// In place, so all is read before any is written. Eight neighbouring threads take other classes and other lines of
// them, so that neither their reads nor their writes meet in a bank. Each takes a run of 128 bytes for each band.
struct Realigner {
  static constexpr int RUNS = TILE_M / 64, UNITS = 8;
  static_assert(REALIGNERS == CLASSES * 8 && TILE_K == UNITS * UNIT);
  const Product& product;
  u32 line_class = threadIdx.x % CLASSES, line = (threadIdx.x / CLASSES + line_class) % 8;
  u32 skew = class_start(product, line_class) % UNIT * sizeof(Factor);

  INLINE void realign(int k, const Pipeline& stage) const {
    constexpr u32 NEXT_RUN = A_K_MAJOR ? 8 * RAW_LINE_BYTES : 16 * UNITS;
    mbarrier_wait(stage.full_barrier(), stage.phase);
    Words raw[RUNS][UNITS + 1];
    UNROLL for (int run = 0; run < RUNS; ++run)
      UNROLL for (int unit = 0; unit <= UNITS; ++unit)
        raw[run][unit] = shared<Words>(stage.a() + line_class * CLASS_BYTES + line * RAW_LINE_BYTES + run * NEXT_RUN + 16 * unit);
    barrier_sync(REALIGN_BARRIER, REALIGNERS);
    const auto place_of = [&](int run, int unit) -> Words& {
      return shared<Words>(stage.a() + TileA::origin(64 * run, 0) + TileA::Layout::offset(unit * UNIT, CLASSES * line + line_class));
    };
    UNROLL for (int run = 0; run < RUNS; ++run)
      UNROLL for (int unit = 0; unit < UNITS; ++unit) place_of(run, unit) = straddling(raw[run][unit], raw[run][unit + 1], skew);
    // What follows a line is the next one, not zeros. Along M it only reaches rows that are not stored.
    if (const int left = product.k - k; A_K_MAJOR && left < TILE_K)
      ROLLED for (int unit = greater(left, 0) / UNIT; unit < UNITS; ++unit)
        UNROLL for (int run = 0; run < RUNS; ++run)
          place_of(run, unit) = first_bytes(place_of(run, unit), (left - unit * UNIT) * int(sizeof(Factor)));
    fence_for_copy_engine();
    mbarrier_arrive(stage.realigned_barrier());
  }
};
