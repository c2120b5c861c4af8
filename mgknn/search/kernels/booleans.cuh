// The metrics of sets, as in mgknn/search/booleans.py. Defines: METRIC.
#pragma once
#include "common.cuh"

constexpr bool BOOLEAN = METRIC >= JACCARD;

// From the counts of the columns that are in both sets, and in each. 0/0 is 0.
template <class T>
DEVICE T boolean_key(T both, T in_query, T in_row, T width) {
  const T apart = METRIC == YULE ? (in_query - both) * (in_row - both) : in_query + in_row - 2 * both;
  if (METRIC == RUSSELLRAO) return (width - both) / width;
  if (METRIC == ROGERSTANIMOTO) return 2 * apart / (width + apart);
  if (apart == 0) return 0;
  if (METRIC == YULE) return 2 * apart / (both * (width - in_query - in_row + both) + apart);
  return apart / (apart + (T)(METRIC == JACCARD ? 1 : METRIC == DICE ? 2 : 0.5) * both);
}
