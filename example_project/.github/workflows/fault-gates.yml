name: Fault gates

on: [push, pull_request]

permissions:
  contents: read

jobs:
  gates:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # requirements.txt lists your own packages, and pytest-dnnfault from its repository or a wheel.
      - run: pip install -r requirements.txt
      - uses: actions/cache@v4
        with:
          path: .pytest_cache/d/dnnfault
          key: faults-${{ github.sha }}
          restore-keys: faults-
      - run: pytest --fault-campaign --fault-report=faults.html --fault-report=faults.md --junitxml=junit.xml
      - if: always()
        run: cat faults.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: fault-report
          path: |
            faults.html
            junit.xml
