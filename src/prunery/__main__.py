from prunery.cli.main import main

raise SystemExit(main())
