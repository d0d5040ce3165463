//! A template's child reaches only what the egress guard allows.
