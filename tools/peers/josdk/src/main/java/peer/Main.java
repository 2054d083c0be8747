package peer;

import io.javaoperatorsdk.operator.Operator;
import java.time.Duration;
import java.util.List;

/** The benchmark's Java Operator SDK peer of `mirror`, or with the argument "webpage", of that. */
public final class Main {
  static final String GROUP = "examples.reconcilia.dev";
  static final String OWNER = "example.com/owner-uid";
  static final String FIELD_MANAGER = "peer";
  private static final int CONCURRENCY = 16;

  private Main() {}

  public static void main(String[] arguments) {
    var operator =
        new Operator(
            settings ->
                settings
                    .withConcurrentReconciliationThreads(CONCURRENCY)
                    // A WebPage has two dependents that can be written at once.
                    .withConcurrentWorkflowExecutorThreads(2 * CONCURRENCY)
                    .withReconciliationTerminationTimeout(Duration.ofSeconds(5)));
    if (arguments.length == 0) {
      operator.register(new MirrorReconciler());
    } else if (List.of(arguments).equals(List.of("webpage"))) {
      operator.register(new WebPageReconciler());
    } else {
      throw new IllegalArgumentException(arguments[0] + " is no workload; give none, or webpage");
    }
    operator.installShutdownHook(Duration.ofSeconds(5));
    operator.start();
  }
}
