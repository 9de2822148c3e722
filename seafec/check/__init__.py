"""`seafec check`, with the parity comparison and the timer that the tests, benchmarks and examples share."""
