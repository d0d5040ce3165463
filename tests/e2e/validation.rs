//! Nothing that a caller sends switches the check of its arguments off.
