"""Double DQN on CartPole, with the environment and the replay buffer inside the compiled training step."""

from collections.abc import Callable

import keras
import tensorflow as tf

from fusetape import layers, loops

STEPS = 50_000
BATCH_SIZE = 64
ENVIRONMENT_COUNT = 16
REPLAY_CAPACITY = 2**19
DISCOUNT = 0.99
TARGET_UPDATE_RATE = 0.003
MIN_EPSILON = 0.1
EPSILON_DECAY_TRANSITIONS = 50_000

# The constants of CartPole-v1.
GRAVITY = 9.8
FORCE = 10.0
TOTAL_MASS = 1.1
POLE_MASS = 0.1
POLE_HALF_LENGTH = 0.5
POLE_MOMENT = POLE_MASS * POLE_HALF_LENGTH
TIME_STEP = 0.02
MAX_POSITION = 2.4
MAX_ANGLE = 0.2095
MAX_EPISODE_STEPS = 500


def sample_initial_states() -> tf.Tensor:
    """Returns a state for each environment: position, velocity, angle, angular velocity and step count."""
    observations = tf.random.uniform((ENVIRONMENT_COUNT, 4), -0.05, 0.05)
    return tf.pad(observations, [[0, 0], [0, 1]])


def step_environments(states: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the states after one Euler step, and whether each episode has terminated."""
    _, velocity, angle, angular_velocity, step_count = tf.unstack(states, axis=1)
    sin = tf.sin(angle)
    cos = tf.cos(angle)
    force = 2 * FORCE * tf.cast(actions, tf.float32) - FORCE
    base_acceleration = (force + POLE_MOMENT * angular_velocity**2 * sin) / TOTAL_MASS
    effective_length = POLE_HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS)
    angular_acceleration = (GRAVITY * sin - cos * base_acceleration) / effective_length
    acceleration = base_acceleration - POLE_MOMENT * angular_acceleration * cos / TOTAL_MASS

    derivatives = [velocity, acceleration, angular_velocity, angular_acceleration, tf.zeros_like(step_count)]
    states = states + tf.stack(derivatives, axis=1) * TIME_STEP
    terminated = (tf.abs(states[:, 0]) > MAX_POSITION) | (tf.abs(states[:, 2]) > MAX_ANGLE)
    step_increment = tf.one_hot(4, depth=5)
    return states + step_increment, terminated


def build_q_network() -> layers.Sequential:
    """Returns a model that maps an observation to the value of each of the two actions."""
    return layers.Sequential(
        [layers.Dense(32, "relu"), layers.Dense(32, "relu"), layers.Dense(2)], input_shape=(4,)
    )


def create_agent(steps: int) -> tuple[Callable[[], dict[str, tf.Tensor]], layers.Sequential, list[object]]:
    """Returns the training step, the Q-network, and all the state that the step updates."""
    q_network = build_q_network()
    target_network = build_q_network()
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-3, steps))
    states = tf.Variable(sample_initial_states(), trainable=False)
    transition_count = tf.Variable(0, trainable=False)
    # A transition is an observation (4 columns), the next observation (4), the action, and `terminated`.
    replay_buffer = tf.Variable(tf.zeros((REPLAY_CAPACITY, 10)), trainable=False)

    def collect_transitions() -> None:
        """Takes one epsilon-greedy action in each environment, and stores the transitions."""
        observations = states[:, :4]
        decay_progress = tf.cast(transition_count, tf.float32) / EPSILON_DECAY_TRANSITIONS
        should_explore = tf.random.uniform([ENVIRONMENT_COUNT]) < tf.maximum(MIN_EPSILON, 1 - decay_progress)
        random_actions = tf.random.uniform([ENVIRONMENT_COUNT], 0, 2, tf.int64)
        actions = tf.where(should_explore, random_actions, tf.argmax(q_network(observations), axis=1))
        next_states, terminated = step_environments(states, actions)

        outcomes = tf.stack([tf.cast(actions, tf.float32), tf.cast(terminated, tf.float32)], axis=1)
        transitions = tf.concat([observations, next_states[:, :4], outcomes], axis=1)
        indices = (transition_count + tf.range(ENVIRONMENT_COUNT))[:, None] % REPLAY_CAPACITY
        replay_buffer.scatter_nd_update(indices, transitions)
        transition_count.assign_add(ENVIRONMENT_COUNT)

        should_reset = terminated | (next_states[:, 4] == MAX_EPISODE_STEPS)
        states.assign(tf.where(should_reset[:, None], sample_initial_states(), next_states))

    def train_step() -> dict[str, tf.Tensor]:
        collect_transitions()
        indices = tf.random.uniform([BATCH_SIZE], 0, tf.minimum(transition_count, REPLAY_CAPACITY), tf.int32)
        transitions = tf.gather(replay_buffer, indices)
        observations = transitions[:, :4]
        next_observations = transitions[:, 4:8]
        actions = tf.cast(transitions[:, 8], tf.int32)
        terminated = transitions[:, 9]

        # Double DQN: the Q-network selects the next action, and the target network evaluates it.
        next_actions = tf.argmax(q_network(next_observations), axis=1)
        next_values = tf.gather(target_network(next_observations), next_actions, batch_dims=1)
        # The reward is −1 on termination, and 0 otherwise.
        targets = DISCOUNT * next_values * (1 - terminated) - terminated
        with tf.GradientTape() as tape:
            values = tf.reduce_sum(q_network(observations) * tf.one_hot(actions, 2), axis=1)
            loss = tf.reduce_mean((values - targets) ** 2)
        optimizer.apply(tape.gradient(loss, q_network.variables), q_network.variables)

        for target_variable, variable in zip(target_network.variables, q_network.variables, strict=True):
            target_variable.assign_add(TARGET_UPDATE_RATE * (variable - target_variable))
        return {"loss": loss, "episode_steps": states[:, 4]}

    loop_state = [q_network, target_network, optimizer, states, transition_count, replay_buffer]
    return train_step, q_network, loop_state


def evaluate_policy(q_network: layers.Sequential) -> float:
    """Returns the mean return of the greedy policy over one episode in each environment."""
    states = sample_initial_states()
    is_running = tf.ones(ENVIRONMENT_COUNT, tf.bool)
    total_reward = 0.0
    for _ in range(MAX_EPISODE_STEPS):
        total_reward += float(tf.reduce_mean(tf.cast(is_running, tf.float32)))
        actions = tf.argmax(q_network(states[:, :4]), axis=1)
        states, terminated = step_environments(states, actions)
        is_running &= ~terminated
    return total_reward


def train_policy(seed: int = 0, steps: int = STEPS) -> tuple[layers.Sequential, dict[str, list[float]]]:
    """Returns the trained Q-network and the training history."""
    keras.utils.set_random_seed(seed)
    train_step, q_network, loop_state = create_agent(steps)
    loop = loops.Loop(train_step, state=loop_state, seed=seed)
    history = loop.run(steps=steps, report_every=1000)
    return q_network, history


def main() -> None:
    q_network, history = train_policy()
    loops.plot_history(history, "cartpole.png")
    print(f"Mean return: {evaluate_policy(q_network):.0f} of {MAX_EPISODE_STEPS}")


if __name__ == "__main__":
    main()
