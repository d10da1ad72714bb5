# Set the variable CARPOOL_URL and the secret CARPOOL_API_KEY in the repository's settings.
name: Review
on: pull_request
permissions:
  contents: read
jobs:
  review:
    # A pull request from a fork gets no secrets.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - name: Ask for a review
        env:
          CARPOOL_URL: ${{ vars.CARPOOL_URL }}
          CARPOOL_API_KEY: ${{ secrets.CARPOOL_API_KEY }}
          CARPOOL_MODEL: gpt-5.4-mini
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          git diff "$BASE...HEAD" > change.diff
          jq -Rs '{model: env.CARPOOL_MODEL, prompt: ("Review this change:\n\n" + .)}' change.diff |
            curl --silent --show-error --fail-with-body --retry 3 --output "$GITHUB_STEP_SUMMARY" \
              --header "Authorization: Bearer $CARPOOL_API_KEY" --header "x-carpool-workload: ci" \
              --data-binary @- "$CARPOOL_URL/model"
