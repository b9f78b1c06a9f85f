// Factor a, where its lines start anywhere. TMA reads only from 16-byte boundaries, but every eighth line is equally
// far past one. So it brings each of the eight classes of lines as one box, a unit wider than the tile, and a
// warpgroup then shifts them into the layout that wgmma reads.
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

// By one warpgroup, in place. Eight neighbouring threads take other classes and other lines of them, so that neither
// their reads nor their writes meet in a bank.
struct Realigner {
  static constexpr int UNITS = CLASSES * CLASS_LINES * LINE_UNITS / 128;
  const Product& product;
  u32 line_class = warpgroup_thread() % CLASSES, line = (warpgroup_thread() / CLASSES + line_class) % CLASS_LINES;
  u32 first_unit = warpgroup_thread() / CLASSES / CLASS_LINES * UNITS;
  u32 skew = class_start(product, line_class) % UNIT * sizeof(Factor);

  INLINE void realign(int k, const Pipeline& stage) const {
    mbarrier_wait(stage.full_barrier(), stage.phase);
    Words raw[UNITS + 1];
    UNROLL for (int unit = 0; unit <= UNITS; ++unit)
      raw[unit] = shared<Words>(stage.a() + line_class * CLASS_BYTES + line * RAW_LINE_BYTES + 16 * (first_unit + unit));
    barrier_sync(REALIGN_BARRIER, 128);
    const auto write = [&](auto trimmed) {
      UNROLL for (int unit = 0; unit < UNITS; ++unit) {
        const int inner = (first_unit + unit) * UNIT;
        const u32 offset = stage.a() + TileA::Layout::offset(inner, CLASSES * line + line_class);
        shared<Words>(offset) = trimmed(straddling(raw[unit], raw[unit + 1], skew), inner);
      }
    };
    // What follows a line is the next one, not zeros. Along M it only reaches rows that are not stored.
    if (const int left = product.k - k; A_K_MAJOR && left < TILE_K)
      write([&](Words words, int inner) { return first_bytes(words, (left - inner) * int(sizeof(Factor))); });
    else write([](Words words, int) { return words; });
    fence_for_copy_engine();
    mbarrier_arrive(stage.realigned_barrier());
  }
};
