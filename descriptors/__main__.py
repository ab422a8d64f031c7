import signal

from .cli import main

if hasattr(signal, "SIGPIPE"):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly when piped into `head`.
raise SystemExit(main())
