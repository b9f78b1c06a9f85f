// Factor a, where its lines start anywhere. TMA reads only from 16-byte boundaries, but every eighth line is equally
// far past one. So it brings each of the eight classes of lines as one box, a unit wider than the tile, and two
// spare warps then shift them into the layout that wgmma reads.
#pragma once
#include "loaders/tiled_loader.cuh"

constexpr int UNIT = 16 / sizeof(Factor);
constexpr int CLASS_LINES = (A_K_MAJOR ? TILE_M : TILE_K) / LINE_CLASSES;
constexpr u32 RAW_LINE_BYTES = (A_K_MAJOR ? TILE_K : TILE_M) * sizeof(Factor) + 16, CLASS_BYTES = CLASS_LINES * RAW_LINE_BYTES;
static_assert(LINE_CLASSES * CLASS_BYTES == A_LOADED_BYTES && CLASS_BYTES % 128 == 0);

// In elements, from the maps' address.
INLINE u32 class_start(const Product& product, u32 line_class) { return product.skew.lead + line_class * product.skew.pitch; }

// A row of a map is eight lines. The classes that have one line more than the rest have a map of their own.
struct SkewedFactor {
  using Shared = Sharers<true>;
  const Product& product;
  int start, batch;

  static INLINE SkewedFactor of(const Product& product, const Work& work, int batch) { return {product, work.m, batch}; }

  template <class Visit> INLINE void for_each_box(int k, Visit visit) const {
    UNROLL for (int own = 0; own < LINE_CLASSES; own += Shared::COUNT) {
      const int line_class = own + Shared::slice();
      const TensorMap& map = line_class < product.skew.longer_classes ? product.tensor_maps[TENSOR_MAPS - 1] : product.map_a;
      const int inner = class_start(product, line_class) / UNIT * UNIT + (A_K_MAJOR ? k : start);
      visit(map, {inner, (A_K_MAJOR ? start : k) / LINE_CLASSES, batch}, line_class * CLASS_BYTES);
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

// In place, so all is read before any is written. A warp takes whole classes, 128 bytes of a line at a time and a word
// to a lane. Addresses then do most of the shifting, which matters since arithmetic is slow beside wgmma.
struct Realigner {
  static constexpr int OWN_CLASSES = LINE_CLASSES * 32 / REALIGNERS, RUNS = TILE_M / 64, LINES = 8;
  static constexpr u32 NEXT_RUN = A_K_MAJOR ? LINES * RAW_LINE_BYTES : 128;
  const Product& product;
  u32 first_class = __shfl_sync(~0u, threadIdx.x % REALIGNERS / 32 * OWN_CLASSES, 0);

  INLINE void realign(int k, const Pipeline& stage) const {
    u32 words[OWN_CLASSES][RUNS * LINES / 4][4];
    const auto for_each_word = [&](int own, auto visit) {
      UNROLL for (int i = 0; i < RUNS * LINES; ++i) visit(words[own][i / 4][i % 4], i / LINES * NEXT_RUN + i % LINES * RAW_LINE_BYTES);
    };
    mbarrier_wait(stage.full_barrier(), stage.phase);
    UNROLL for (int own = 0; own < OWN_CLASSES; ++own) {
      const u32 skew = class_start(product, first_class + own) % UNIT;
      const u32 start = stage.a() + (first_class + own) * CLASS_BYTES + 4 * (skew / 2 + lane());
      for_each_word(own, [&](u32& word, u32 later) { word = load_shared<u32>(start, later); });
      if (skew % 2 == 0) continue;
      for_each_word(own, [&](u32& word, u32 later) { word = __funnelshift_r(word, load_shared<u32>(start, later + 4), 16); });
    }
    // What follows a line is the next one, not zeros. Along M it only reaches rows that are not stored.
    if (A_K_MAJOR && k + TILE_K > product.k) {
      const int left = product.k - k - 2 * int(lane());
      UNROLL for (int own = 0; own < OWN_CLASSES; ++own)
        for_each_word(own, [&](u32& word, u32) { word &= left > 1 ? ~0u : left > 0 ? 0xffff : 0; });
    }
    barrier_sync(REALIGN_BARRIER, REALIGNERS);
    UNROLL for (int own = 0; own < OWN_CLASSES; ++own) {
      const u32 start = whole(stage.a() + TileA::Layout::offset(lane() % 8 * UNIT, lane() / 8 * LINE_CLASSES + first_class + own));
      UNROLL for (int four = 0; four < RUNS * LINES / 4; ++four) store_matrices<4, false>(start + four * 4 * LINE_CLASSES * 128, words[own][four]);
    }
    mbarrier_arrive(stage.realigned_barrier());
  }
};
