//! Compiles the code in the README and in docs/. The behaviour tests are in tests/behaviour.
