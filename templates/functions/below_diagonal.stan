// The entries below the diagonal, row by row: (2, 1), (3, 1), (3, 2) and so on.
vector below_diagonal(matrix m) {
  vector[choose(rows(m), 2)] entries;
  for (i in 2:rows(m)) {
    for (j in 1:(i - 1)) {
      entries[choose(i - 1, 2) + j] = m[i, j];
    }
  }
  return entries;
}
