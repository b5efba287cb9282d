// sum_segments(values[index], last_chunk), without a copy of all indexed values. An index of
// rows(values) + 1 pads a chunk with 0.
vector sum_indexed_segments(vector values, array[] int index, array[] int last_chunk) {
  int chunk_count = last_chunk[size(last_chunk)];
  int chunk_size = size(index) %/% chunk_count;
  vector[rows(values) + 1] padded = append_row(values, 0);
  vector[chunk_count] chunk_sums = padded[index[1:chunk_count]];
  for (i in 2:chunk_size) {
    chunk_sums += padded[index[((i - 1) * chunk_count + 1):(i * chunk_count)]];
  }
  return sum_segments(chunk_sums, last_chunk);
}
