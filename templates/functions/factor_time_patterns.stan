// The Cholesky factor of the correlations at each pattern of times, flattened and concatenated.
// L is the Cholesky factor of the correlations at all times.
vector factor_time_patterns(int entry_count, matrix L, array[] int times, array[] int lengths) {
  vector[entry_count] factors;
  int first_time = 1;
  int first_entry = 1;
  for (p in 1:size(lengths)) {
    int m = lengths[p];
    int last_entry = first_entry + m * m - 1;
    int is_complete = m == rows(L);  // the pattern has all times, in their original order
    for (t in 1:m) {
      is_complete = is_complete && times[first_time + t - 1] == t;
    }
    if (is_complete) {
      factors[first_entry:last_entry] = to_vector(L);
    } else {
      factors[first_entry:last_entry] =
          to_vector(cholesky_decompose(tcrossprod(L[segment(times, first_time, m)])));
    }
    first_time += m;
    first_entry = last_entry + 1;
  }
  return factors;
}
