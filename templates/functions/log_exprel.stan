// log(expm1(x) / x), without overflow. The small constant gives the limit at 0.
vector log_exprel(vector x) {
  vector[rows(x)] magnitude = abs(x) + 1e-20;
  return (x + magnitude) / 2 + log(-expm1(-magnitude) ./ magnitude);
}
real log_exprel(real x) {
  real magnitude = abs(x) + 1e-20;
  return (x + magnitude) / 2 + log(-expm1(-magnitude) / magnitude);
}
