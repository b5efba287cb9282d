// The log of the lower or upper tail of gamma(a, 1). Where Stan's built-in or its gradient is inaccurate,
// it comes from the series or from Lentz's continued fraction.
real log_gamma_tail(real x, real a, int is_upper) {
  real min_x = is_upper ? exp(-250 / a) : fmax(a - 2 * sqrt(a), a / 4);
  if (a < 100 && x > min_x && x < (a < 10 ? a + 30 : a)) {
    return is_upper ? gamma_lccdf(x | a, 1) : gamma_lcdf(x | a, 1);
  }
  if (x == 0 || is_inf(x)) {
    return (x == 0) == is_upper ? 0 : negative_infinity();
  }
  int uses_fraction = x > a + 1;
  real total = uses_fraction ? inv(x + 1 - a) : inv(a);
  real k = 0;
  if (uses_fraction) {
    real c = 1e100;
    real d = total;
    while (abs(c * d - 1) > 1e-13 && k < 1e5) {
      k += 1;
      c = x + 1 - a + 2 * k + k * (a - k) / c;
      d = inv(x + 1 - a + 2 * k + k * (a - k) * d);
      total *= c * d;
    }
  } else {
    real term = total;
    while (term > 1e-14 * total && k < 1e6) {
      k += 1;
      term *= x / (a + k);
      total += term;
    }
  }
  real log_tail = a * log(x) - x - lgamma(a) + log(total);
  return uses_fraction == is_upper ? log_tail : log1m_exp(log_tail);
}
