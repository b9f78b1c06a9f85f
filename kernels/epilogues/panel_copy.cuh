// Copies a staged chunk to global memory where TMA cannot: adjacent threads take adjacent pieces of a line.
#pragma once
#include "epilogues/chunk.cuh"
#include "words.cuh"

template <class T, int TENSOR> struct PanelCopy {
  using Staged = Panel<T>;
  static constexpr int UNIT = 16 / sizeof(T), SECTOR = 2 * UNIT;  // in elements

  const Place& place;
  u32 panel;

  INLINE int length() const { return lesser(SWAP ? place.work.m_end - place.chunk_m() : place.work.n_end - place.chunk_n(), Staged::INNER); }
  INLINE int lines() const { return lesser(SWAP ? place.work.n_end - place.chunk_n() : place.work.m_end - place.chunk_m(), Staged::OUTER); }

  INLINE T* target(int inner, int line) const {
    return place.address<T, TENSOR, true>(place.chunk_m() + (SWAP ? inner : line), place.chunk_n() + (SWAP ? line : inner));
  }

  template <class Piece> INLINE Piece staged(int inner, int line) const { return shared<Piece>(panel + Staged::offset(inner, line)); }

  // Calls visit(piece, line, whether the line exists) for PIECES pieces of each line. Unrolled, so that several loads are in flight.
  template <int PIECES, class Visit> INLINE void for_each(Visit visit) const {
    constexpr int STEPS = ceil_div(PIECES * Staged::OUTER, 128);
    _Pragma("unroll 4") for (int step = 0; step < STEPS; ++step) {
      const u32 item = 128 * step + warpgroup_thread();
      visit(int(item % PIECES), int(item / PIECES), int(item / PIECES) < lines());
    }
  }

  template <int PIECE> INLINE void copy_pieces() const {
    for_each<Staged::INNER / PIECE>([&](int piece, int line, bool inside) {
      const auto values = staged<Packed<T, PIECE>>(piece * PIECE, inside ? line : 0);
      auto* to = reinterpret_cast<Packed<T, PIECE>*>(target(piece * PIECE, line));
      if (inside && piece * PIECE < length()) *to = values;
    });
  }

  // Lines that start anywhere. L2 is slow at writing part of a sector, so the whole ones go in aligned units, and only
  // what is left at a line's two ends goes element by element.
  INLINE void copy_realigned() const {
    const auto head_of = [&](const T* start) { return lesser<int>(-u32(u64(start)) % 32 / sizeof(T), length()); };
    for_each<Staged::INNER / UNIT>([&](int unit, int line, bool inside) {
      T* start = target(0, line);
      const int head = head_of(start), first = head + unit * UNIT, row = inside ? line : 0;
      const auto unit_at = [&](int inner) { return staged<Words>(lesser(inner / UNIT * UNIT, Staged::INNER - UNIT), row); };
      const Words values = straddling(unit_at(first), unit_at(first + UNIT), first % UNIT * sizeof(T));
      if (inside && unit / 2 < (length() - head) / SECTOR) *reinterpret_cast<Words*>(start + first) = values;
    });
    // Together the two ends are at most one sector if the line is a whole number of them, and else under two.
    ROLLED for (int round = 0; round < 1 + (length() % SECTOR != 0); ++round)
      for_each<SECTOR>([&](int element, int line, bool inside) {
        T* start = target(0, line);
        const int head = head_of(start), spare = round * SECTOR + element;
        const int inner = spare < head ? spare : spare + u32(length() - head) / SECTOR * SECTOR;
        const T value = staged<T>(lesser(inner, Staged::INNER - 1), inside ? line : 0);
        if (inside && inner < length()) start[inner] = value;
      });
  }

  INLINE void run() const {
    if constexpr (ALIGNED_OUT) copy_pieces<UNIT>();
    else if constexpr (STRIDED_OUT) copy_pieces<1>();
    else copy_realigned();
  }
};
