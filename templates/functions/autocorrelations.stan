// The correlation at each lag, from the partial autocorrelations (Durbin-Levinson).
vector autocorrelations(vector pacf) {
  vector[rows(pacf)] acf = pacf;
  vector[rows(pacf)] weights = pacf;
  real unexplained = 1 - square(pacf[1]);
  for (k in 2:rows(pacf)) {
    vector[k - 1] reversed = reverse(weights[1:(k - 1)]);
    real explained = dot_product(reversed, acf[1:(k - 1)]);
    acf[k] = explained + pacf[k] * unexplained;
    weights[1:(k - 1)] = weights[1:(k - 1)] - pacf[k] * reversed;
    weights[k] = pacf[k];
    unexplained *= 1 - square(pacf[k]);
  }
  return acf;
}
