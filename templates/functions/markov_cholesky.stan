// The Cholesky factor of the correlations of a Markov chain, given those between adjacent elements.
matrix markov_cholesky(vector steps) {
  int n = rows(steps) + 1;
  matrix[n, n] upper_factor = rep_matrix(0, n, n);
  upper_factor[1, 1] = 1;
  for (i in 2:n) {
    upper_factor[1:(i - 1), i] = steps[i - 1] * upper_factor[1:(i - 1), i - 1];
    upper_factor[i, i] = sqrt(1 - square(steps[i - 1]));
  }
  return upper_factor';
}
