// Conditional mean and variance of each residual given the preceding ones (Kalman filter, unit innovation sd).
// `ar` and `ma` have equal length. `position` is the index within the series; `steps` is the time since the previous row.
matrix arma_moments(vector residuals, vector ar, vector ma, array[] int position, array[] int steps) {
  int order = rows(ar);
  vector[order] impulse = ar + ma;
  matrix[order, order] noise = impulse * impulse';
  matrix[order, order] transition = rep_matrix(0, order, order);
  transition[:, 1] = ar;
  for (k in 2:order) {
    transition[k - 1, k] = 1;
  }
  vector[order] state = rep_vector(0, order);
  matrix[order, order] covariance = rep_matrix(0, order, order);
  vector[rows(residuals)] means;
  vector[rows(residuals)] variances;
  int is_state_known = 1;  // the covariance is 0 until a series skips a time step
  for (n in 1:rows(residuals)) {
    if (position[n] == 1) {
      state = rep_vector(0, order);
      covariance = rep_matrix(0, order, order);
      is_state_known = 1;
    }
    for (k in 2:steps[n]) {
      state = transition * state;
      covariance = transition * covariance * transition' + noise;
      is_state_known = 0;
    }
    means[n] = state[1];
    variances[n] = 1 + covariance[1, 1];
    if (is_state_known) {
      state = transition * state + impulse * (residuals[n] - means[n]);
    } else {
      vector[order] gain = (transition * covariance[:, 1] + impulse) / variances[n];
      state = transition * state + gain * (residuals[n] - means[n]);
      covariance = transition * covariance * transition' + noise - variances[n] * gain * gain';
    }
  }
  return append_col(means, variances);
}
