"""Programs that tests run under a limit, on simulated cards or a real one."""
