// The partial autocorrelations, from the correlation at each lag (Durbin-Levinson).
vector partial_autocorrelations(vector acf) {
  vector[rows(acf)] pacf = acf;
  vector[rows(acf)] weights = acf;
  real unexplained = 1 - square(pacf[1]);
  for (k in 2:rows(acf)) {
    vector[k - 1] reversed = reverse(weights[1:(k - 1)]);
    real explained = dot_product(reversed, acf[1:(k - 1)]);
    pacf[k] = (acf[k] - explained) / unexplained;
    weights[1:(k - 1)] = weights[1:(k - 1)] - pacf[k] * reversed;
    weights[k] = pacf[k];
    unexplained *= 1 - square(pacf[k]);
  }
  return pacf;
}
