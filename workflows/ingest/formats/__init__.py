"""Reading rows from JSONL, CSV, Parquet and plain lines, and writing Parquet."""
