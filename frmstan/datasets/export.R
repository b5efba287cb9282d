# Exports the CSV files and factors.json from the R packages. Run `Rscript export.R` in this directory.
read_table <- function(package, name, file = name) {
  tables <- new.env()
  data(list = file, package = package, envir = tables)
  as.data.frame(tables[[name]])
}
packages <- c(
  BtheB = "HSAUR3", cbpp = "lme4", ChickWeight = "datasets", epilepsy = "brms", inhaler = "brms", kidney = "brms",
  loss = "brms", mcycle = "MASS", Salamanders = "glmmTMB", sleepstudy = "lme4", warpbreaks = "datasets"
)
tables <- Map(read_table, packages, names(packages))
names(tables) <- names(packages)
tables$gbsg <- read_table("survival", "gbsg", "cancer")
tables$bcg <- read_table("metadat", "dat.bcg")

# The sample of schools, and the number of schools in each cell of the population.
select_cells <- function(name) {
  schools <- read_table("survey", name, "api")
  meals <- cut(schools$meals, c(0, 25, 50, 75, 100), c("0-25", "26-50", "51-75", "76-100"), include.lowest = TRUE)
  data.frame(county = schools$cname, stype = schools$stype, meals, sch.wide = schools$sch.wide)
}
tables$apistrat <- select_cells("apistrat")
tables$apicounts <- aggregate(schools ~ county + stype + meals, cbind(select_cells("apipop"), schools = 1), sum)

# One row per person, and one column per item.
responses <- transform(read_table("lme4", "VerbAgg"), id = as.integer(id), r2 = as.integer(r2 == "Y"))
tables$VerbAgg <- reshape(responses[c("id", "item", "r2")], direction = "wide", idvar = "id", timevar = "item")
names(tables$VerbAgg) <- sub("r2.", "", names(tables$VerbAgg), fixed = TRUE)

factors <- list()
for (name in names(tables)[order(tolower(names(tables)))]) {
  table <- tables[[name]]
  write.csv(table, paste0(name, ".csv"), row.names = FALSE, quote = FALSE, na = "")
  factors[[name]] <- lapply(Filter(is.factor, table), function(x) list(categories = levels(x), ordered = is.ordered(x)))
}
jsonlite::write_json(factors, "factors.json", auto_unbox = TRUE, pretty = TRUE)
