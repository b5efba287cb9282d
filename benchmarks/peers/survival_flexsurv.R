# Prints the CPU seconds of flexsurv's summary() for each kind of curve, as JSON.
# Arguments: the data file, the distribution, and the numbers of curves, times and draws.
suppressMessages(library(flexsurv))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
sizes <- as.integer(arguments[3:5])
fit <- flexsurvreg(Surv(rfstime / 365, status) ~ hormon + age + nodes, data = data, dist = arguments[2])
times <- seq(0, 7, length.out = sizes[2] + 1)[-1]
measure_seconds <- function(kind, curve_count) {
  sum(system.time(summary(fit, head(data, curve_count), type = kind, t = times, B = sizes[3]))[1:2])
}
invisible(measure_seconds("survival", 1))
seconds <- lapply(c(survival = "survival", hazard = "hazard", cumhaz = "cumhaz"), measure_seconds, sizes[1])
# One numerical integration per curve, time and draw takes too long, so the time for one curve is scaled up.
seconds$rmst <- measure_seconds("rmst", 1) * sizes[1]
cat(jsonlite::toJSON(seconds, auto_unbox = TRUE))
