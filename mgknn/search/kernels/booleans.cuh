// The metrics of sets, as in mgknn/search/booleans.py. Defines: METRIC.
#pragma once
#include "common.cuh"

constexpr bool BOOLEAN = METRIC >= JACCARD;

// A screen's quotient is within two units in the last place.
DEVICE double quotient(double a, double b) { return a / b; }
DEVICE float quotient(float a, float b) { return a * reciprocal(b); }

// From the counts of the columns that are in both sets, and in each. 0/0 is 0.
template <class T>
DEVICE T boolean_key(T both, T in_query, T in_row, T width) {
  const T apart = METRIC == YULE ? (in_query - both) * (in_row - both) : in_query + in_row - 2 * both;
  if (METRIC == HAMMING) return quotient(apart, width);
  if (METRIC == RUSSELLRAO) return quotient(width - both, width);
  if (METRIC == ROGERSTANIMOTO) return quotient(2 * apart, width + apart);
  if (apart == 0) return 0;
  if (METRIC == YULE) return quotient(2 * apart, both * (width - in_query - in_row + both) + apart);
  return quotient(apart, apart + (T)(METRIC == JACCARD ? 1 : METRIC == DICE ? 2 : 0.5) * both);
}
