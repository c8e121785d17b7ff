"""The layer classes, which `bigquant_spark.nn` exports and the BigDL file reader instantiates."""
