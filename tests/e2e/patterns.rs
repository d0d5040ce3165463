//! Every spelling of a tool that Toolway shows names it in a pattern.
