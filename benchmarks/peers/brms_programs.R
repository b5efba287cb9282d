# Writes brms's Stan program and data for each job of sweep.py. Usage: Rscript brms_programs.R jobs.json
suppressMessages(library(brms))
options(warn = -1)
evaluate_text <- function(text) eval(parse(text = text), globalenv())
for (job in jsonlite::fromJSON(commandArgs(TRUE)[1], simplifyVector = FALSE)) try({
  arguments <- list(
    evaluate_text(job$formula),
    read.csv(job$data_path, stringsAsFactors = TRUE),
    family = if (grepl("(", job$family, fixed = TRUE)) suppressMessages(evaluate_text(job$family)) else job$family,
    prior = evaluate_text(job$prior),
    data2 = lapply(job$matrix_paths, function(path) as.matrix(read.csv(path, row.names = 1)))
  )
  cmdstanr::write_stan_json(unclass(do.call(standata, arguments)), paste0(job$output_prefix, ".data.json"))
  writeLines(do.call(stancode, arguments), paste0(job$output_prefix, ".stan"))
})
