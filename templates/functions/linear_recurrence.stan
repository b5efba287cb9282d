// Solves result[n] = inputs[n] + carry[n] * result[n - 1] by a prefix scan. Each iteration doubles
// the lag, so a few vector operations replace a loop over the elements.
vector linear_recurrence(vector inputs, vector carry, int iteration_count) {
  int n = rows(inputs);
  vector[n] result = inputs;
  vector[n] weights = carry;
  int lag = 1;
  for (k in 1:iteration_count) {
    result[(lag + 1):n] = result[(lag + 1):n] + weights[(lag + 1):n] .* result[1:(n - lag)];
    weights[(lag + 1):n] = weights[(lag + 1):n] .* weights[1:(n - lag)];
    lag *= 2;
  }
  return result;
}
