# Writes the R files of this directory, with each writer's defaults. Run it here, in a UTF-8 locale.
data <- data.frame(
  y = c(1.5, -0.25, 1234.5, NA),
  n = c(2L, 10L, NA, 4L),
  arm = factor(c("b c", "a", NA, "a"), c("b c", "a", "unused")),
  dose = ordered(c("lo", "hi", "mid", NA), c("lo", "mid", "hi")),
  note = c('say "hi", twice', "größe", NA, "back\\slash\nand line"),
  ok = c(TRUE, NA, FALSE, TRUE),
  day = as.Date(c("2021-01-01", "2021-03-01", NA, "1969-12-31")),
  at = as.POSIXct(c("2021-01-01 00:00", "2021-07-01 12:30", NA, "2021-01-02 08:00"), tz = "Europe/Berlin"),
  row.names = c("Mazda RX4", "b", "c", "d")
)
write.csv(data, "write_csv.csv")
write.csv2(data, "write_csv2.csv")
write.table(data, "write_table.txt")
write.table(data, "write_table.tsv", sep = "\t")
saveRDS(data, "data_frame.rds")
save(data, file = "workspace.RData", compress = "bzip2")

tibble <- tibble::tibble(scaled = scale(c(1, 2, 3)), named = c(a = 1L, b = NA, c = 3L), list = list(1, "a", NULL))
tibble$matrix <- matrix(1:6, 3)
tibble$with_na <- addNA(factor(c("a", NA, "a")))
tibble$duration <- as.difftime(c(1, 2, 36), units = "hours")
tibble$labeled <- structure(
  c(1, 0, 9), labels = c(yes = 1, no = 0, refused = 9), na_values = 9,
  class = c("haven_labelled_spss", "haven_labelled", "vctrs_vctr", "double")
)
saveRDS(tibble, "tibble.rds", compress = "xz")

kinship <- matrix(c(1, 0.5, 0.25, 2), 2, dimnames = list(c("b", "a"), c("b", "a")))
saveRDS(kinship, "matrix.rds")
write.table(kinship, "matrix.txt")
write.csv2(kinship, "matrix.csv")
