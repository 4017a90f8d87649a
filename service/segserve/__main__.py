from segserve.cli import main

raise SystemExit(main())
