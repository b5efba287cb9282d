// Standardized effects u, one row per level, given the level's data. Their precision is
// I + (R * factor)' * (R * factor) = C * C', and u = C'^-1 * (C^-1 * score + noise). Levels with
// the same design share R, a block of `qr_factors`. The last column is log(det(C)).
matrix conditional_group_effects(matrix scores, matrix noise, matrix factor, matrix qr_factors,
    array[] int levels, array[] int counts) {
  int k = cols(scores);
  matrix[rows(scores), k + 1] result;
  int first = 1;
  for (p in 1:size(counts)) {
    array[counts[p]] int indices = segment(levels, first, counts[p]);
    matrix[k, k] R = block(qr_factors, (p - 1) * k + 1, 1, k, k);
    matrix[k, k] C = cholesky_decompose(add_diag(crossprod(R * factor), 1));
    matrix[counts[p], k] whitened_mean = mdivide_left_tri_low(C, scores[indices]')';
    result[indices] = append_col(mdivide_right_tri_low(whitened_mean + noise[indices], C),
                              rep_vector(sum(log(diagonal(C))), counts[p]));
    first += counts[p];
  }
  return result;
}
