// Each row of r is normal with mean zero and covariance L * L'. Constants are dropped.
real multi_normal_rows_lpdf(matrix r, matrix L) {
  return -0.5 * dot_self(to_vector(mdivide_left_tri_low(L, r'))) - rows(r) * sum(log(diagonal(L)));
}
