"""`python -m jaxrl_course` is the `jaxrl` command."""

from jaxrl_course.cli.main import main

raise SystemExit(main())
