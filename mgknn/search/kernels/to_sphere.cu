// Latitudes and longitudes as points on the unit sphere. Defines: ROW.
#include "common.cuh"

// Angles so large that their rounding counts give NaN, which no screen takes.
KERNEL void to_sphere(const ROW* angles, int count, double* points) {
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= count) return;
  const double latitude = angles[2 * at], longitude = angles[2 * at + 1];
  points[3 * at] = cos(latitude) * cos(longitude);
  points[3 * at + 1] = cos(latitude) * sin(longitude);
  points[3 * at + 2] = fabs(latitude) + fabs(longitude) <= 16 ? sin(latitude) : (double)(INF - INF);
}
