"""The benchmark behind `cute-lowbit bench`: timing, cases, records, tables and plots."""
