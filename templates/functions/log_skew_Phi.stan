// The log of the standard skew-normal CDF. Owen's formula cancels in the lower tail, where the density
// is integrated instead, by the double-exponential rule in units of its rate of decay.
real log_skew_Phi(real z, real alpha) {
  real p = Phi(z) - 2 * owens_t(z, alpha);
  if (p > 1e-6) {
    return log(p);
  }
  real log_at_z = exact_log_Phi(alpha * z) - square(z) / 2;
  real rate = alpha * exp(-log_mills_ratio(-alpha * z)) - z;
  real total = 0;
  for (k in -14:16) {
    real t = exp(k / 4.0 - exp(-k / 4.0));
    real x = z - t / rate;
    total += t * (1 + exp(-k / 4.0)) / 4 * exp(exact_log_Phi(alpha * x) - square(x) / 2 - log_at_z);
  }
  return log_at_z + log(total / rate * sqrt(2 / pi()));
}
