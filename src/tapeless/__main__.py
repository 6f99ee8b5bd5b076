from tapeless.cli import main

raise SystemExit(main())
