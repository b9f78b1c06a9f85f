// TMA. A load spoils its target at once and fills it later; a store reads only when a wait forces it to.
#include "machine.h"

// As tensor_maps.py writes it.
struct Map {
  u8* address;
  u64 extents[5], outer_stride_bytes[4];
  u16 box[5], mark;
  u8 rank, element_bytes, swizzle_bytes, rounds_to_tf32;
  short lower[3], upper[3];  // im2col, whose box is {channels, pixels}
  u8 steps[3];
};

struct Box {
  Map map;
  std::array<int, 5> at;
  u32 bytes;
  std::array<int, 3> tap = {};

  Box(const TensorMap& opaque, std::array<int, 5> at, u32 rank) : at(at) {
    memcpy(&map, &opaque, sizeof(map));
    REQUIRE(map.mark == 0x7e50 && map.rank == rank, "this is no tensor map of rank %u", rank);
    REQUIRE(i64(at[0]) * map.element_bytes % 16 == 0, "TMA's inner coordinate %d is not on a 16-byte boundary", at[0]);
    REQUIRE(map.swizzle_bytes == 16 || map.box[0] * map.element_bytes == map.swizzle_bytes, "a box narrower than its swizzle is not modelled");
    bytes = std::accumulate(map.box, map.box + rank, u32(map.element_bytes), std::multiplies());
  }

  // im2col walks the pixels of a bounding box in the map's steps, and carries into the next axis at its edge.
  i64 pixel_coordinate(u32 axis, u32& carry) const {
    if (axis == map.rank - 1u) return i64(at[axis]) + carry;
    const int lower = map.lower[axis - 1], step = map.steps[axis - 1];
    const i64 span = i64(map.extents[axis]) + map.upper[axis - 1] - lower, count = (span + step - 1) / step;
    REQUIRE(at[axis] >= lower && at[axis] - lower < span && (at[axis] - lower) % step == 0, "an im2col load starts off its bounding box");
    const i64 index = (at[axis] - lower) / step + carry;
    carry = index / count;
    return lower + index % count * step + tap[axis - 1];
  }

  // Calls visit(shared, global, bytes inside the tensor) for each 16 bytes of the box.
  void for_each_unit(u32 offset, u32 rank, auto visit) const {
    const u32 line_bytes = map.box[0] * map.element_bytes;
    for (u32 line = 0; line < bytes / line_bytes; ++line) {
      u8* global = map.address;
      bool inside = true;
      for (u32 axis = 1, rest = line; axis < map.rank; ++axis) {
        const u64 coordinate = map.steps[0] ? pixel_coordinate(axis, rest) : i64(at[axis]) + std::exchange(rest, rest / map.box[axis]) % map.box[axis];
        inside &= coordinate < map.extents[axis], global += coordinate * map.outer_stride_bytes[axis - 1];
      }
      for (u32 byte = 0; byte < line_bytes; byte += 16) {
        const i64 start = i64(at[0]) * map.element_bytes + byte, left = map.extents[0] * map.element_bytes - start;
        u8* unit = shared_at(swizzled(offset + line * line_bytes + byte, map.swizzle_bytes), 16, 16, rank);
        visit(unit, global + start, inside && start >= 0 ? std::clamp<i64>(left, 0, 16) : 0);
      }
    }
  }

  u8* claim(u32 offset, u32 rank) const {
    REQUIRE(warp->follows_previous_kernel, "TMA ran before the wait for the previous kernel");
    return shared_at(offset, bytes, 128, rank);
  }
};

static Box tiled(const TensorMap& map, Coordinates at) { return Box(map, {at.inner, at.outer, at.batch}, 3); }

static u32 nearest_tf32(u32 bits) { return bits << 1 > 0xff000000 ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff; }

static void start_load(const Box& box, u32 to, u32 barrier, u32 rank) {
  memset(box.claim(to, rank), GARBAGE, box.bytes);
  loads_in_flight.push_back([=] {
    box.for_each_unit(to, rank, [&](u8* unit, const u8* global, u32 inside) {
      u32 words[4] = {};
      memcpy(words, global, inside);
      if (box.map.rounds_to_tf32) std::transform(words, words + 4, words, nearest_tf32);
      memcpy(unit, words, 16);
    });
    complete_bytes(barrier, box.bytes, rank);
  });
}

void tma_load(const TensorMap& map, Coordinates at, u32 to, u32 barrier) { start_load(tiled(map, at), to, barrier, warp->block->rank); }

void tma_load_multicast(const TensorMap& map, Coordinates at, u32 to, u32 barrier, u16 ranks) {
  for (u32 rank = 0; rank < 16; ++rank)
    if (ranks >> rank & 1) start_load(tiled(map, at), to, barrier, rank);
}

void load_im2col(const TensorMap& map, const Im2colCoordinates& at, int rank, u32 to, u32 barrier, u16 ranks) {
  Box box(map, {at.channel, at.pixel[0], at.pixel[1], at.pixel[2]}, rank + 2);
  REQUIRE(box.map.steps[0], "this is no im2col map");
  box.at[rank + 1] = at.image;
  for (int axis = 0; axis < rank; ++axis) {
    REQUIRE(at.tap[axis] < (rank == 1 ? 65536 : rank == 2 ? 256 : 32), "an im2col offset of %d is too large", at.tap[axis]);
    box.tap[axis] = at.tap[axis];
  }
  for (u32 target = 0; target < 16; ++target)
    if (ranks ? ranks >> target & 1 : target == warp->block->rank) start_load(box, to, barrier, target);
}

void tma_prefetch_to_l2(const TensorMap& map, Coordinates at) { tiled(map, at); }

void tma_store(const TensorMap& map, Coordinates at, u32 from) {
  REQUIRE(at.inner >= 0 && at.outer >= 0 && at.batch >= 0, "a TMA store cannot start at a negative coordinate");
  const Box box = tiled(map, at);
  box.claim(from, OWN_RANK);
  self->stores.operations.push_back([=] {
    box.for_each_unit(from, OWN_RANK, [](const u8* unit, u8* global, u32 inside) { memcpy(global, unit, inside); });
  });
}

void tma_commit_stores() { self->stores.commit(); }
void finish_stores(u32 pending) { self->stores.finish(pending, [](u32 i) { self->stores.operations[i](); }); }
