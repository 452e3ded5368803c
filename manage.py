#!/usr/bin/env python
from dashboard.manage import main

if __name__ == "__main__":
    main()
