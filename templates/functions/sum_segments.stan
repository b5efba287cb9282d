// The sums of the segments of values, a matrix in column-major order whose rows are chunks. Each
// segment ends with the chunk in last_chunk. Summing the chunks first shortens the cumulative sum.
vector sum_segments(vector values, array[] int last_chunk) {
  int segment_count = size(last_chunk);
  int chunk_count = last_chunk[segment_count];
  int chunk_size = rows(values) %/% chunk_count;
  vector[chunk_count] chunk_sums = values[1:chunk_count];
  for (i in 2:chunk_size) {
    chunk_sums += values[((i - 1) * chunk_count + 1):(i * chunk_count)];
  }
  vector[segment_count + 1] totals = append_row(0, cumulative_sum(chunk_sums)[last_chunk]);
  return tail(totals, segment_count) - head(totals, segment_count);
}
