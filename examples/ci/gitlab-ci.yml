# Set CARPOOL_URL, and CARPOOL_API_KEY as a masked variable, in the project's CI/CD settings.
review:
  image: alpine:3
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    CARPOOL_MODEL: gpt-5.4-mini
    GIT_DEPTH: "0"
  before_script:
    - apk add --no-cache curl git jq
  script:
    - git diff "$CI_MERGE_REQUEST_DIFF_BASE_SHA" HEAD > change.diff
    - |
      jq -Rs '{model: env.CARPOOL_MODEL, prompt: ("Review this change:\n\n" + .)}' change.diff |
        curl --silent --show-error --fail-with-body --retry 3 --output review.md \
          --header "Authorization: Bearer $CARPOOL_API_KEY" --header "x-carpool-workload: ci" \
          --data-binary @- "$CARPOOL_URL/model"
  artifacts:
    when: always # If the request fails, the file has the reason.
    paths: [review.md]
