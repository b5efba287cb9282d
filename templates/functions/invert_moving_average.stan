// Recovers the innovations of a moving average. `time_step` is the number of preceding rows in the series.
vector invert_moving_average(vector residuals, vector ma, data vector time_step) {
  vector[rows(residuals)] errors = residuals;
  for (n in 1:rows(residuals)) {
    real e = residuals[n];
    for (lag in 1:rows(ma)) {
      if (lag <= time_step[n]) {
        e -= ma[lag] * errors[n - lag];
      }
    }
    errors[n] = e;
  }
  return errors;
}
