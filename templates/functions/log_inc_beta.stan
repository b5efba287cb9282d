// The log of the beta CDF, by Lentz's continued fraction for the nearer tail.
// Stan's built-in underflows, and has no gradient once a and b reach about 500.
real log_inc_beta(real x, real a, real b) {
  if (x <= 0 || x >= 1) {
    return x <= 0 ? negative_infinity() : 0;
  }
  int is_lower = x < (a + 1) / (a + b + 2);
  real u = is_lower ? x : 1 - x;
  real p = is_lower ? a : b;
  real q = is_lower ? b : a;
  real c = 1;
  real d = inv(1 - (p + q) * u / (p + 1));
  real fraction = d;
  real change = 0;
  real k = 0;
  while (abs(change - 1) > 1e-13 && k < 1e5) {
    k += 1;
    real even = k * (q - k) * u / ((p + 2 * k - 1) * (p + 2 * k));
    real odd = -(p + k) * (p + q + k) * u / ((p + 2 * k) * (p + 2 * k + 1));
    c = 1 + even / c;
    d = inv(1 + even * d);
    change = c * d;
    c = 1 + odd / c;
    d = inv(1 + odd * d);
    change *= c * d;
    fraction *= change;
  }
  real log_tail = a * log(x) + b * log1m(x) - lbeta(a, b) + log(fraction / p);
  return is_lower ? log_tail : log1m_exp(log_tail);
}
