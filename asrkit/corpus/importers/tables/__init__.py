"""Corpora that are a list of rows: CSV and its kin, JSON, spreadsheets and Parquet."""
