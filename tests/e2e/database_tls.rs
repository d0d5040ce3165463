//! `sslmode` and `sslrootcert` mean what they mean to `psql`.
