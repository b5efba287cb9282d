// The variance of each value of an ARMA(1, 1) series given the preceding values, for a unit innovation sd.
// Its excess p over 1 follows p[n] = added[n] + carry[n] p[n - 1] / (1 + p[n - 1]), a map of the form
// (a p + b) / (c p + 1). Each iteration composes these maps over twice as many rows.
vector arma_variances(vector added, vector carry, int iteration_count) {
  int n = rows(added);
  vector[n] a = added + carry;
  vector[n] b = added;
  vector[n] c = rep_vector(1, n);
  int lag = 1;
  for (k in 1:iteration_count) {
    vector[n - lag] d = c[(lag + 1):n] .* b[1:(n - lag)] + 1;
    vector[n - lag] next_a = (a[(lag + 1):n] .* a[1:(n - lag)] + b[(lag + 1):n] .* c[1:(n - lag)]) ./ d;
    vector[n - lag] next_b = (a[(lag + 1):n] .* b[1:(n - lag)] + b[(lag + 1):n]) ./ d;
    vector[n - lag] next_c = (c[(lag + 1):n] .* a[1:(n - lag)] + c[1:(n - lag)]) ./ d;
    a[(lag + 1):n] = next_a;
    b[(lag + 1):n] = next_b;
    c[(lag + 1):n] = next_c;
    lag *= 2;
  }
  return 1 + b;
}
