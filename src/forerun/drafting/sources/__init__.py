"""Sources of guesses, one to a file. Each answers the question of which tokens may follow a branch."""
