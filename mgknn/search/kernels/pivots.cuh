// Two vectors are at least as far apart as their distances from any pivot differ.
#pragma once
#include "frame.cuh"

constexpr int PIVOTS = 4;

// Bounds on some vectors' distances from each pivot, in the frame.
struct Box {
  float least[PIVOTS], most[PIVOTS];

  // It holds every vector within `reach` of these. A reach of -INF leaves it empty.
  DEVICE Box grown(float reach) const {
    Box box;
    for (int p = 0; p < PIVOTS; p++) box.least[p] = __fsub_rd(least[p], reach), box.most[p] = __fadd_ru(most[p], reach);
    return box;
  }

  DEVICE bool meets(const Box& other) const {
    bool all = true;
    for (int p = 0; p < PIVOTS; p++) all &= least[p] <= other.most[p] && other.least[p] <= most[p];
    return all;
  }
};

template <class Column>
DEVICE Box box_around(Column column, const double* pivots, int width, const Team& team) {
  double squares[PIVOTS] = {};
  for (int j = team.lane; j < width; j += team.size) {
    const double value = column(j);
    for (int p = 0; p < PIVOTS; p++) {
      const double difference = value - pivots[p * width + j];
      squares[p] = fma(difference, difference, squares[p]);
    }
  }
  Box box;
  for (int p = 0; p < PIVOTS; p++) {
    const double distance = sqrt(team.sum(squares[p]));
    box.least[p] = below(distance), box.most[p] = above(distance);
  }
  return box;
}
